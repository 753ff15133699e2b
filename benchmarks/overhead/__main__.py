"""Print some rows of the overhead table, and rewrite nothing.

python -m benchmarks.overhead [ROW...] [--quick]     # from the repository's root
"""

import argparse

from benchmarks.overhead import rows, tables


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.overhead")
    parser.add_argument("rows", nargs="*", metavar="ROW", help=", ".join(rows.ROWS))
    parser.add_argument("--quick", action="store_true", help="fewer rounds and smaller ledgers")
    options = parser.parse_args()
    if unknown := set(options.rows) - set(rows.ROWS):
        parser.error(f"there is no row {unknown.pop()!r}")
    names = options.rows or rows.ROWS
    results = [result for name in names for result in rows.measure(name, options.quick)]
    print(tables.table(results), *tables.profiles(results), sep="\n\n")


if __name__ == "__main__":
    main()
