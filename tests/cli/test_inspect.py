import json
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import tdmer
from tdmer.tools._contents import ClassRow, pick_images
from tests.cli.command_line import rows
from tests.photos import photo_crops


def count_pixels(path, colour):
    return int((np.asarray(Image.open(path).convert("RGB")) == colour).all(2).sum())


def test_codes_are_described_with_their_names_as_plain_text(cli):
    names = [r"$\nonsense$", "[/red]\x1b猫"]
    images = photo_crops(3, (3, 8, 10))
    tdmer.compress(images, tdmer.CP(2), labels=[1, 0, 1], class_names=names).save("$^$.tdmer")
    status, output, errors = cli("inspect $^$.tdmer")
    assert (status, errors) == (0, "")
    assert {
        "Kind codes",
        "Format 1",
        "Codec cp, rank 2",
        "Image shape 3×8×10",
        "Bytes 138",
        "Ratio 5.22",
        r"$\nonsense$ 0 1 46 46.0",
        r"[/red]\x1b猫 1 2 92 46.0",
    } <= set(rows(output))
    assert Image.open("$^$-sheet.png").format == "PNG"


def test_classes_pay_for_the_offsets_of_codes_that_vary(cli):
    images = photo_crops(3, (3, 16, 16))
    tdmer.compress(images, tdmer.JPEG(), labels=[7, 2, 7]).save("a.tdmer")
    nbytes = tdmer.compress(images[::2], tdmer.JPEG()).nbytes
    assert f"7 2 {nbytes:,} {nbytes / 2:.1f}" in rows(cli("inspect a.tdmer --images 0")[1])
    assert not Path("a-sheet.png").exists()


@pytest.mark.parametrize(("channels", "colour"), [(1, 9), (2, 9), (3, (9, 8, 7)), (5, (9, 8, 7))])
def test_the_sheet_shows_a_bounded_number_of_any_images(cli, channels, colour):
    images = (9 - torch.arange(channels)).byte().view(-1, 1, 1).expand(9, -1, 8, 16)
    tdmer.compress(images, tdmer.Raw()).save("a.tdmer")
    assert cli("inspect a.tdmer --images 2 --out a.png")[0] == 0
    assert count_pixels("a.png", colour) == pytest.approx(2 * 128 * 64, rel=0.02)


def test_a_memory_shows_its_budget_and_both_kinds(cli):
    memory = tdmer.ReplayMemory(1000, tdmer.CP(2), raw_fraction=0.4, max_error=None)
    memory.save("empty.tdmer")
    assert "no images to draw" in cli("inspect empty.tdmer")[1]
    memory.add(photo_crops(20, (3, 8, 8)), [4, 9] * 10)
    memory.save("memory.tdmer")
    lines = set(rows(cli("inspect memory.tdmer")[1]))
    assert {"Images 16: 2 raw + 14 coded", "Budget 1,000 bytes, 97.2% used"} <= lines
    assert "9 1 7 486 60.8" in lines
    raw, coded = (count_pixels("memory-sheet.png", x) for x in ((21, 101, 192), (217, 72, 15)))
    assert coded == pytest.approx(7 * raw, rel=0.1)
    assert raw > 1000


def test_the_picks_are_spread_over_classes_and_kinds():
    positions = torch.arange(1000).view(100, 10)
    classes = [ClassRow(label, own[:1], own[1:], 0) for label, own in enumerate(positions)]
    assert pick_images(classes, 4) == [
        (0, 0, "raw"),
        (1, 0, "coded"),
        (500, 50, "raw"),
        (501, 50, "coded"),
    ]
    assert [pick.position for pick in pick_images(classes[:2], 60)] == list(range(20))


def test_a_checkpoint_names_its_classes_in_the_order_learnt(cli):
    short = "--preset demo --base 1 --epoch-scale 0.005 --codec raw --memory 4 --device cpu"
    assert cli(f"run {short} --classes 2 --class-order rocket,cat --out run")[0] == 0
    end = json.loads(Path("run/results.json").read_text())["tasks"][-1]
    status, output, _ = cli("inspect run/checkpoint.safetensors")
    assert status == 0
    expected = {"Kind checkpoint", f"Bytes {end['bytes']:,}", "rocket 0 2 0 6,144 3,072.0"}
    assert expected <= set(rows(output))


def test_a_sheet_is_replaced_only_on_request(cli):
    tdmer.compress(photo_crops(1, (3, 8, 8)), tdmer.Raw()).save("a.tdmer")
    sheet = Path("a-sheet.png")
    sheet.write_text("mine")
    assert cli("inspect a.tdmer")[0] == 0
    assert cli("inspect a.tdmer --out a-sheet.png")[0] == 2
    assert sheet.read_text() == "mine"
    assert cli("inspect a.tdmer --overwrite")[0] == 0
    assert Image.open(sheet).format == "PNG"


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        ("missing.tdmer", "cannot read missing.tdmer"),
        (".", "cannot read ."),
        ("notes.txt", "not a tdmer file"),
        ("notes.txt --out a.jpg", "must end in .png"),
    ],
)
def test_a_mistake_is_one_line(cli, line, complaint):
    Path("notes.txt").write_text("nothing that tdmer wrote")
    status, output, errors = cli(f"inspect {line}")
    assert (status, output, errors.count("\n")) == (2, "", 1)
    assert complaint in errors
