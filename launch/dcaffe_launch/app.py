"""The program that the commands register with, and the flags that go before any of them."""

import logging
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

import dcaffe
from dcaffe.report import configure_logging, glog
from dcaffe_launch.gflags import CommandLine
from dcaffe_launch.signals import release_signals
from dcaffe_sync import world

logger = logging.getLogger("dcaffe.launch")

app = typer.Typer(add_completion=False, rich_markup_mode=None, pretty_exceptions_enable=False)

_COMMANDS_OF_ALL_RANKS = ("train", "selftest")  # Under a launcher, rank 0 does the others alone.


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"dcaffe {dcaffe.__version__}")
        raise typer.Exit


@app.callback()
def set_up(
    context: typer.Context,
    verbose: Annotated[bool, Option("--verbose", help="Log the set-up of every layer.")] = False,
    log_dir: Annotated[
        str, Option("--log_dir", metavar="DIR", envvar="GLOG_log_dir", help="Also log to a file in DIR.")
    ] = "",
    minloglevel: Annotated[
        int, Option(metavar="N", envvar="GLOG_minloglevel", help="Log warnings and up (1), or errors (2).")
    ] = 0,
    logtostderr: Annotated[
        bool, Option("--logtostderr/--nologtostderr", envvar="GLOG_logtostderr", hidden=True)
    ] = False,
    alsologtostderr: Annotated[
        bool, Option("--alsologtostderr/--noalsologtostderr", envvar="GLOG_alsologtostderr", hidden=True)
    ] = True,
    stderrthreshold: Annotated[int, Option(envvar="GLOG_stderrthreshold", hidden=True)] = glog.ERROR,
    verbosity: Annotated[int, Option("--v", envvar="GLOG_v", hidden=True)] = 0,
    _colour: Annotated[bool, Option("--colorlogtostderr", hidden=True)] = False,
    _version: Annotated[
        bool, Option("--version", callback=_show_version, is_eager=True, help="Show the version and exit.")
    ] = False,
) -> None:
    """Caffe as a distributed trainer. Flags may be spelt as in Caffe: -solver=x is --solver x."""
    if context.invoked_subcommand != "train":
        release_signals()
    if world().rank != 0:
        if context.invoked_subcommand not in _COMMANDS_OF_ALL_RANKS:
            raise typer.Exit
        configure_logging(min_severity=glog.FATAL)  # Only the watchdog speaks here.
        return
    configure_logging(
        verbose=verbose or verbosity > 0,
        min_severity=minloglevel,
        log_dir=Path(log_dir) if log_dir and not logtostderr else None,
        stderr_severity=0 if alsologtostderr else stderrthreshold,
    )
    for option in command_line(context).ignored:
        logger.warning("%s means nothing to %s, and is ignored.", option, context.invoked_subcommand)


def command_line(context: typer.Context) -> CommandLine:
    assert isinstance(context.obj, CommandLine)
    return context.obj
