"""Bar charts side by side, as one SVG."""

from html import escape

PANEL, BAR, ROW, LABEL = 330, 160, 26, 85


def draw(panels):
    """`panels` maps a title to its unit and its values by name."""
    rows = max(len(values) for _, values in panels.values())
    width, height = PANEL * len(panels), 48 + ROW * rows
    shapes = [f'<rect width="{width}" height="{height}" rx="6" fill="#fff"/>']
    for column, (title, (unit, values)) in enumerate(panels.items()):
        left = 14 + PANEL * column
        shapes.append(f'<text x="{left}" y="24" font-weight="bold">{escape(title)}</text>')
        for row, (name, value) in enumerate(values.items()):
            top, length = 38 + ROW * row, max(BAR * value / max(values.values()), 1)
            colour = "#0b7a5c" if name == "unbroken" else "#a9b2bc"
            shapes += [
                f'<text x="{left}" y="{top + 14}">{escape(name)}</text>',
                f'<rect x="{left + LABEL}" y="{top}" width="{length:.1f}" height="18" fill="{colour}"/>',
                f'<text x="{left + LABEL + length + 6:.1f}" y="{top + 14}">{figure(value)} {unit}</text>',
            ]
    style = 'font-family="sans-serif" font-size="13" fill="#1f2328"'
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" {style}>',
            *shapes,
            "</svg>\n",
        ]
    )


def figure(value):
    return (
        f"{value:,.0f}"
        if value >= 100 or isinstance(value, int)
        else f"{value:.1f}"
        if value >= 3
        else f"{value:.2f}"
    )
