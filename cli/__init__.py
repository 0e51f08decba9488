"""The `packprep` command. Each command imports what it needs when it runs, so help is quick."""

import gc
import logging
from typing import Any

import click

from packprep import ConfigError, PackprepError, __version__
from packprep.wording import printable, printable_lines

from .calibrate import calibrate
from .compare import compare
from .demo import demo
from .doctor import doctor
from .export import export
from .inspect import inspect
from .plan import plan
from .presets import presets
from .scan import scan
from .show import show
from .trace import trace
from .verify import verify

# Python's own threshold is 700. Imports, compiling and scanning make millions of objects, and would
# spend a fifth of their time in the collector.
_OBJECTS_BETWEEN_COLLECTIONS = 100_000


class _BadSettings(click.ClickException):
    exit_code = 2


class _Stderr(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "Warning: " if record.levelno >= logging.WARNING else ""
        click.echo(prefix + record.getMessage(), err=True)


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        log = logging.getLogger("packprep")
        handler = _Stderr()
        level = log.level
        log.addHandler(handler)
        log.setLevel(logging.INFO)
        thresholds = gc.get_threshold()
        gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
        try:
            return super().invoke(ctx)
        except ConfigError as error:
            raise _BadSettings(str(error)) from None
        except PackprepError as error:
            raise click.ClickException(str(error)) from None
        except click.UsageError as error:  # its message may quote an argument
            message = error.format_message()
            if message == printable_lines(message):
                raise
            raise click.UsageError(printable_lines(message), error.ctx) from None
        except BrokenPipeError:  # click ends quietly
            raise
        except OSError as error:
            message = f"{printable(error)}. Check the path and its permissions."
            raise click.ClickException(message) from None
        except UnicodeEncodeError as error:  # Arrow takes only paths that are UTF-8
            raise click.ClickException(f"{error.object!a}: not valid UTF-8. Rename it.") from None
        except MemoryError:
            raise click.ClickException(
                "Out of memory. Use a larger machine, fewer --workers or a smaller corpus."
            ) from None
        finally:
            log.removeHandler(handler)
            log.setLevel(level)
            gc.set_threshold(*thresholds)


@click.group(
    cls=_Commands,
    commands=[
        calibrate,
        compare,
        demo,
        doctor,
        export,
        inspect,
        plan,
        presets,
        scan,
        show,
        trace,
        verify,
    ],
    context_settings={"help_option_names": ["-h", "--help"], "show_default": True},
)
@click.version_option(__version__, prog_name="packprep")
def main() -> None:
    """Plan balanced sequence packs once, before training, and replay them in the trainer."""
