"""Runs a command in tmux, types some keys, and saves the screen as a PNG.

    python3 scripts/screenshot.py assets/screen.png "target/release/vramscope --demo" --keys Down

Needs tmux, Pillow, pyte, and the JetBrains Mono and DejaVu Sans Mono fonts.
"""

from __future__ import annotations

import argparse
import subprocess
import tempfile
import time
from typing import Any

import pyte
from PIL import Image, ImageColor, ImageDraw, ImageFont

CELL_WIDTH, CELL_HEIGHT, MARGIN = 12, 26, 20
SHADES = {"▓": 3, "▒": 2, "░": 1}
EIGHTHS = " ▁▂▃▄▅▆▇█"
FACES = {
    (False, False): "Regular",
    (True, False): "Bold",
    (False, True): "Italic",
    (True, True): "BoldItalic",
}


def capture(options: argparse.Namespace) -> pyte.Screen:
    with tempfile.TemporaryDirectory() as directory:
        tmux = ["tmux", "-u", "-f", "/dev/null", "-S", f"{directory}/socket"]
        size = ["-x", str(options.columns), "-y", str(options.rows)]
        subprocess.run([*tmux, "new-session", "-d", *size, options.command], check=True)
        time.sleep(options.wait)
        for key in options.keys:
            subprocess.run([*tmux, "send-keys", key], check=True)
            time.sleep(0.4)
        text = subprocess.check_output([*tmux, "capture-pane", "-p", "-e", "-N"], encoding="utf-8")
        subprocess.run([*tmux, "kill-server"], check=True)
    screen = pyte.Screen(options.columns, options.rows)
    pyte.Stream(screen).feed(text.rstrip("\n").replace("\n", "\r\n"))
    return screen


def draw_cell(draw: ImageDraw.ImageDraw, x: int, y: int, cell: Any, ink: str, paper: str) -> None:
    """Blocks and rules are drawn as shapes that fill the cell, as terminals draw them."""
    front, back = (
        default if name == "default" else name if name in ImageColor.colormap else f"#{name}"
        for name, default in ((cell.fg, ink), (cell.bg, paper))
    )
    if cell.reverse:
        front, back = back, front
    right, bottom = x + CELL_WIDTH - 1, y + CELL_HEIGHT - 1
    middle_x, middle_y = x + CELL_WIDTH // 2, y + CELL_HEIGHT // 2
    draw.rectangle((x, y, right, bottom), back)
    if cell.data in ("", " "):
        return
    if cell.data in EIGHTHS:
        draw.rectangle((x, bottom + 1 - CELL_HEIGHT * EIGHTHS.index(cell.data) // 8, right, bottom), front)
    elif cell.data in SHADES:
        lit = [(0, 0), (1, 1), (1, 0)][: SHADES[cell.data]]
        draw.point(
            [(a, b) for a in range(x, right + 1) for b in range(y, bottom + 1) if (a % 2, b % 2) in lit],
            front,
        )
    elif cell.data in "▚▞":
        upper, lower = (x, middle_x) if cell.data == "▚" else (middle_x, x)
        draw.rectangle((upper, y, upper + CELL_WIDTH // 2 - 1, middle_y - 1), front)
        draw.rectangle((lower, middle_y, lower + CELL_WIDTH // 2 - 1, bottom), front)
    elif cell.data in "─│":
        draw.line(
            (x, middle_y, right, middle_y) if cell.data == "─" else (middle_x, y, middle_x, bottom), front
        )
    else:
        name = f"JetBrainsMono-{FACES[cell.bold, cell.italics]}" if cell.data.isascii() else "DejaVuSansMono"
        draw.text((x, y + 20), cell.data, front, ImageFont.truetype(f"{name}.ttf", 20), anchor="ls")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("picture")
    parser.add_argument("command")
    parser.add_argument("--keys", nargs="*", default=[])
    parser.add_argument("--columns", type=int, default=128)
    parser.add_argument("--rows", type=int, default=32)
    parser.add_argument("--wait", type=float, default=1.5)
    parser.add_argument("--light", action="store_true")
    options = parser.parse_args()

    screen = capture(options)
    ink, paper = ("#24292f", "#ffffff") if options.light else ("#d7dae0", "#14161b")
    size = (screen.columns * CELL_WIDTH + 2 * MARGIN, screen.lines * CELL_HEIGHT + 2 * MARGIN)
    picture = Image.new("RGB", size, paper)
    draw = ImageDraw.Draw(picture)
    for row in range(screen.lines):
        for column in range(screen.columns):
            cell = screen.buffer[row][column]
            draw_cell(draw, MARGIN + column * CELL_WIDTH, MARGIN + row * CELL_HEIGHT, cell, ink, paper)
    picture.save(options.picture, optimize=True)


if __name__ == "__main__":
    main()
