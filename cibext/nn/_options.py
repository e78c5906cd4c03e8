"""Which options of `CIBLoss` go together, and which can change later. Its signature declares them."""

from typing import Any

# Options that only affect a term which `terms` leaves out.
_IDLE = {
    "compression": ("lower", "pairing", "gather", "critic_embed", "critic_dim", "queue"),
    "alignment": ("upper", "scope", "visual_weight", "text_weight"),
    "no_lower": ("lower", "gather", "critic_embed", "critic_dim", "queue"),
}
_OF_CIB_VQA = {"lower": "nwj", "scope": "batch", "score_cap": None}
_LONGEST_QUEUE = 65_536
# Options that decide which weights the module has.
FIXED = (
    *("pairing", "density", "critic_embed", "critic_dim", "hidden_dim", "logvar_range", "queue"),
    *("visual_dim", "text_dim", "visual_input_dim", "text_input_dim"),
)


def check_together(options: dict[str, Any], defaults: dict[str, Any], choices: dict[str, tuple]) -> None:
    if options["queue"] > _LONGEST_QUEUE:
        raise ValueError(f"queue must be at most {_LONGEST_QUEUE:,}, got {options['queue']:,}")
    for name, allowed in choices.items():
        if options[name] not in allowed:
            raise ValueError(f"{name} must be one of {', '.join(map(repr, allowed))}, got {options[name]!r}")
    terms, visual_dim, text_dim = options["terms"], options["visual_dim"], options["text_dim"]
    for name in _IDLE.get(terms, ()):
        if options[name] != defaults[name]:
            raise ValueError(f"{name}={options[name]!r} has no effect: terms={terms!r} leaves out the term it sets")
    if options["pairing"] == "cib-vqa" and (wrong := [name for name, x in _OF_CIB_VQA.items() if options[name] != x]):
        needs = ", ".join(f"{name}={_OF_CIB_VQA[name]!r}" for name in wrong)
        raise ValueError(f"pairing='cib-vqa' repeats the loss of the authors' code, so it needs {needs}")
    if options["pairing"] != "pooled":
        if visual_dim != text_dim or visual_dim % 2:
            raise ValueError(
                f"pairing='matched' needs equal, even widths, got visual_dim={visual_dim} and text_dim={text_dim}"
            )
        if options["density"] != "unit":
            raise ValueError("pairing='matched' reads a density from each token, so it needs density='unit'")
        if options["queue"]:
            raise ValueError(
                "queue holds mean tokens, which pairing='matched' does not score. It has many negatives already"
            )
        if not options["critic_embed"]:
            raise ValueError("critic_embed=False has no effect: under pairing='matched' there are no such layers")


def check_critic(critic: Any, options: dict[str, Any]) -> None:
    if critic == "concat":
        return
    if options["terms"] not in ("full", "alignment"):
        raise ValueError(f"critic has no effect: terms={options['terms']!r} leaves out the term it sets")
    if not options["critic_embed"]:
        raise ValueError("critic_embed=False has no effect: only critic='concat' has such layers")


def needs_other_weights(name: str, old: Any, new: Any, has_critic: bool) -> bool:
    if name == "lower":
        return (old == "mine") != (new == "mine")  # MINE keeps a moving average
    if name == "terms":
        return new in ("full", "alignment") and not has_critic
    return name in FIXED and old != new
