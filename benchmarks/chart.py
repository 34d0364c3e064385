"""The benchmark as an SVG: for each workload, a bar for each library."""

_ROW, _GAP, _LEFT, _BAR, _WIDTH = 20, 14, 210, 430, 760


def draw_chart(speeds: dict[str, dict[str, float]]) -> str:
    parts, y = ['<text x="12" y="24" font-weight="bold">Environment steps per second</text>'], 42
    for title, libraries in speeds.items():
        parts.append(f'<text x="12" y="{y + 13}" font-weight="bold">{title}</text>')
        for library, speed in sorted(libraries.items(), key=lambda item: -item[1]):
            width = max(1.0, _BAR * speed / max(libraries.values()))
            colour = "#1f6feb" if library == "rl-training" else "#a8b0ba"
            parts += [
                f'<text x="{_LEFT - 8}" y="{y + 13}" text-anchor="end">{library}</text>',
                f'<rect x="{_LEFT}" y="{y}" width="{width:.0f}" height="16" fill="{colour}"/>',
                f'<text x="{_LEFT + width + 6:.0f}" y="{y + 13}">{speed:,.0f}</text>',
            ]
            y += _ROW
        y += _GAP
    opening = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{y}" '
        'font-family="sans-serif" font-size="13" fill="#1f2328">'
    )
    return "\n".join(
        [opening, f'<rect width="{_WIDTH}" height="{y}" fill="#fff"/>', *parts, "</svg>\n"]
    )
