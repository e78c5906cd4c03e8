"""Finding the command that a command line names, and wording its faults."""

import sys
from typing import Any

from cibext._bench import commands as core
from cibext.vqa._commands import COMMANDS, flags
from cibext.vqa._messages import SettingError, printable, say


def run(argv: list[str]) -> int:
    """This parser only finds the command. Those of the toolkit then read their own flags."""
    parser, commands = core.parser()
    levels = {"": commands}
    for command, kind in COMMANDS.items():
        family, _, name = command.rpartition(" ")
        if family not in levels:
            plots = levels[""].add_parser(family, help="Draw plots like those of the CIB and D-VQA papers.")
            levels[family] = plots.add_subparsers(required=True, metavar="kind")
        levels[family].add_parser(name, help=kind.__doc__, add_help=False).set_defaults(toolkit=command)
    args, words = parser.parse_known_args(argv)
    if "toolkit" not in args:
        return core.run(argv)
    settings: Any = flags.parse(COMMANDS[args.toolkit], words, args.toolkit)
    if last_line := settings.run():
        say(last_line, result=True)
    return 0


def tell(kind: str, fault: object) -> None:
    lines = (fault.spelled(flags.flag) if isinstance(fault, SettingError) else str(fault)).strip().split("\n")
    # A loader's worker puts its traceback before the message.
    message = lines[-1].partition(": ")[2] if "DataLoader worker" in lines[0] else " ".join(map(str.strip, lines))
    print(printable(f"{kind}: {message}"), file=sys.stderr, flush=True)
