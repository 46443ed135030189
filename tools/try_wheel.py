"""Runs the README's code on the installed jaxops15, with `compiled` or with `plain` formulas."""

import doctest
import pathlib
import sys
import warnings


def main(way: str) -> None:
    text = (pathlib.Path(__file__).parent.parent / "README.md").read_text().replace("```", "\n")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        test = doctest.DocTestParser().get_doctest(text, {}, "README.md", None, 0)
        failed, attempted = doctest.DocTestRunner().run(test)
    fell_back = [str(w.message) for w in caught if "runs more slowly, by XLA" in str(w.message)]
    print(f"{attempted - failed} of {attempted} lines are right", *fell_back[:1], sep="\n")
    if failed or bool(fell_back) != (way == "plain"):
        sys.exit(f"expected right results from {way} formulas")


if __name__ == "__main__":
    main(*sys.argv[1:])
