"""Finding the command that a command line names, and wording its faults."""

import sys
from typing import Any

from cibext._bench import commands as core
from cibext.vqa._commands import COMMANDS, flags
from cibext.vqa._config import names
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
    try:
        if last_line := settings.run():
            say(last_line, result=True)
    except SettingError as error:
        unused = set(names(type(settings))) - settings.given
        error.offers = {name: text for name, text in error.offers.items() if name in unused}
        raise
    return 0


def tell(kind: str, fault: object) -> None:
    message = fault.spelled(flags.flag) if isinstance(fault, SettingError) else str(fault)
    print(printable(f"{kind}: {' '.join(map(str.strip, message.strip().splitlines()))}"), file=sys.stderr, flush=True)
