"""Open TensorBoard on easgd's own layout:

    easgd dashboard RUN_DIR [--port 6006]

Give a folder of runs to compare them. Further flags are TensorBoard's.
"""

import sys
from pathlib import Path

from tensorboard import default, program
from tensorboard.plugins.custom_scalar.custom_scalars_plugin import CustomScalarsPlugin

from easgd.cli.command import exit_code, new_parser


def main() -> int:
    parser = new_parser("dashboard", __doc__)
    parser.add_argument("folder", type=Path, metavar="RUN_DIR")
    arguments, flags = parser.parse_known_args()
    folder: Path = arguments.folder
    if not folder.is_dir():
        parser.error(f"{folder} is not a folder")
    logs = folder / "tensorboard" if (folder / "tensorboard").is_dir() else folder
    # TensorBoard opens on its first plugin that has data.
    board = program.TensorBoard(sorted(default.get_plugins(), key=lambda plugin: plugin is not CustomScalarsPlugin))
    board.configure(["easgd.dashboard", "--logdir", str(logs), *flags])
    return exit_code(board.main)


if __name__ == "__main__":
    sys.exit(main())
