"""What `tdmer compress --compare` prints."""

from rich.console import Console

from tdmer._api import make_table
from tdmer.tools import COMMON_PSNRS, SPEED_PSNR, Comparison, Point, bytes_at_psnr, nearest_point


def print_comparison(console: Console, comparison: Comparison, raw_bytes: int) -> None:
    points = make_table(["Codec", "Setting", "Bytes", "Ratio", "PSNR, dB", "Decoded/s"])
    summary = make_table(
        ["Codec", *(f"{psnr:g} dB" for psnr in COMMON_PSNRS), "Decoded/s"],
        "Bytes an image, interpolated",
    )
    for name, curve in comparison.curves.items():
        for point in curve:
            points.add_row(
                name,
                point.setting,
                f"{point.nbytes:,.0f}",
                f"{raw_bytes / point.nbytes:.2f}",
                "exact" if point.psnr is None else f"{point.psnr:.2f}",
                f"{point.speed:,.0f}",
            )
        points.add_section()
        sizes = (_bytes_cell(curve, psnr) for psnr in COMMON_PSNRS)
        summary.add_row(name, *sizes, f"{nearest_point(curve, SPEED_PSNR).speed:,.0f}")
    console.print(points)
    console.print(summary)
    console.print(
        "≤: the smallest size measured that does better. -: no setting measured does.\n"
        f"Decoded/s: images a second, at the setting nearest {SPEED_PSNR:g} dB."
    )
    for name, curve in comparison.curves.items():
        if curve[0].codec._wants_boxes:
            console.print(f"{name} keeps the centre here; in a run, the network chooses its box.")
    for name, reason in comparison.skipped.items():
        console.print(f"Skipped {name}: {reason}", soft_wrap=True)


def _bytes_cell(curve: list[Point], psnr: float) -> str:
    if (nbytes := bytes_at_psnr(curve, psnr)) is not None:
        return f"{nbytes:,.0f}"
    better = [point.nbytes for point in curve if point.psnr is None or point.psnr > psnr]
    return f"≤ {min(better):,.0f}" if better else "-"
