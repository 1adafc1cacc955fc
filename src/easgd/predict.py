"""Classify the rows of a file, or a folder of images, with a finished run's model:

    easgd predict RUN_DIR FILE [--output FILE]

Each row keeps its place and its columns, and gains `prediction` and `probability`.
"""

import argparse
import os
import sys
from pathlib import Path

from easgd.cli.command import exit_code, new_parser
from easgd.data.readers.source import Source
from easgd.data.readers.table import TableFormat
from easgd.prediction.classifier import Export
from easgd.prediction.output import write_rows
from easgd.util.checks import require


def parse_arguments() -> argparse.Namespace:
    parser = new_parser("predict", __doc__)
    parser.add_argument("run_dir", type=Path, metavar="RUN_DIR", help="or its model/ folder")
    parser.add_argument("file", metavar="FILE", help="in any format that training reads, or a .txt with a text a line")
    parser.add_argument("--output", type=Path, metavar="FILE", help=".csv or .jsonl (default: CSV on standard output)")
    parser.add_argument("--batch-size", type=int, default=256, metavar="N", help="default: %(default)s")
    found = parser.add_argument_group("found from the file unless given")
    found.add_argument("--text-column", metavar="NAME_OR_POSITION", help="positions count from 0")
    found.add_argument("--header", choices=["true", "false"])
    found.add_argument("--separator", metavar="CHARACTER", help="or tab")
    found.add_argument("--encoding", metavar="NAME")
    found.add_argument("--sheet", metavar="NAME")
    return parser.parse_args()


def predict(arguments: argparse.Namespace, source: Source) -> None:
    output: Path | None = arguments.output
    require(arguments.batch_size >= 1, "--batch-size", arguments.batch_size, "at least 1")
    if output:
        require(
            output.suffix.lower() in (".csv", ".jsonl"),
            "--output",
            output,
            "a .csv file, which spreadsheets open, or .jsonl",
        )
        require(output.resolve() != source.path.resolve(), "--output", output, "another file than the input")
    header = None if arguments.header is None else arguments.header == "true"
    options = TableFormat(arguments.encoding, arguments.separator, header, arguments.sheet)
    names, rows = Export(arguments.run_dir).classify(source, options, arguments.text_column, arguments.batch_size)
    try:
        count = write_rows(output, names, rows)
    except BrokenPipeError:  # the reader has seen enough, as `head` does
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return
    if output:
        print(f"Wrote {count:,} row(s) to {output}", file=sys.stderr)


def main() -> int:
    arguments = parse_arguments()
    source = Source("", arguments.file, option_format="--{} ")
    code = exit_code(lambda: predict(arguments, source))
    for note in source.notes:
        print(f"Warning: {note}", file=sys.stderr)
    return code


if __name__ == "__main__":
    sys.exit(main())
