"""`tdmer learn`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from tdmer import _api
from tdmer._photos import LEARN_SETTINGS
from tdmer.cli._run import with_setting_flags
from tdmer.experiment import SettingsError


def _change(metavar: str, description: str) -> Any:
    return typer.Option(
        metavar=metavar, help=f"{description}; may be repeated.", rich_help_panel="With --from"
    )


def learn(
    data: Annotated[
        Path | None,
        typer.Argument(help="Folder with a folder of photos for each class.", show_default=False),
    ] = None,
    out: Annotated[
        Path | None, typer.Option(help="Folder for the new run (default: named after the data).")
    ] = None,
    from_run: Annotated[
        Path | None,
        typer.Option("--from", metavar="RUN", help="Run to add to or change, without its photos."),
    ] = None,
    backbone: Annotated[
        str | None, typer.Option(metavar="timm/NAME", help="Another pretrained model of timm.")
    ] = None,
    tune: Annotated[
        bool | None,
        typer.Option(help="Train the backbone's last stage too, if the held-out photos gain."),
    ] = None,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Start again, replacing the folder's run.")
    ] = False,
    forget: Annotated[list[str] | None, _change("CLASS", "Drop a class")] = None,
    rename: Annotated[list[str] | None, _change("OLD=NEW", "Give a class another name")] = None,
    merge: Annotated[
        list[str] | None, _change("CLASS=INTO", "Make a class part of another")
    ] = None,
    remove: Annotated[list[str] | None, _change("FILE", "Drop the image from this file")] = None,
    relabel: Annotated[
        list[str] | None, _change("FILE=CLASS", "Correct the label of a photo")
    ] = None,
    restore: Annotated[
        list[str] | None,
        _change("CLASS|FILE", "Learn these photos as the folder labels them, undoing changes"),
    ] = None,
    **flags: Any,
) -> None:
    """Learn a folder of photos with a pretrained network, or change what a run has learnt.

    The run keeps compressed copies of the photos, so the originals are never needed again.

    The first run fixes --quality and --image-size. Without --quality, the stored photos get a
    quality of 50, which falls as far as 12.5 if they run out of room. Without --image-size, the
    network sees all of a photo but the outer sixteenth on each side.

    A flag that can have no effect is refused. So is an ambiguous file name, and the error lists the
    choices. New photos of a forgotten class stay out too, unless you give --restore. After a change
    that drops, moves or merges photos, or a change of backbone, the run has a single task, so its
    report shows no history.

    Without a connection, a command that must download a backbone stops and says so.
    """
    _api.learn(
        data,
        out=out,
        from_run=from_run,
        backbone=backbone,
        tune=tune,
        forget=forget or (),
        rename=_pairs("--rename", rename or ()),
        merge=_pairs("--merge", merge or ()),
        remove=remove or (),
        relabel=_pairs("--relabel", relabel or ()),
        restore=restore or (),
        overwrite=overwrite,
        **flags,
    )


with_setting_flags(learn, LEARN_SETTINGS)


def _pairs(flag: str, texts: Sequence[str]) -> dict[str, str]:
    pairs: dict[str, str] = {}
    for text in texts:
        if text.count("=") != 1 and not (flag == "--relabel" and "=" in text):
            raise SettingsError(f"{flag} takes two names with one = between them, not {text!r}")
        old, new = (name.strip() for name in text.rsplit("=", 1))
        if pairs.setdefault(old, new) != new:
            raise SettingsError(f"{old!r} has two changes; give one")
    return pairs
