"""`python -m packprep`, which is how torchrun starts a module."""

from packprep.cli import main  # type: ignore[import-not-found]  # it is the folder cli/

if __name__ == "__main__":
    main(prog_name="packprep")
