"""Escaping of CSV cells that a spreadsheet would evaluate as formulas (CSV injection)."""

_FORMULA_PREFIXES = ("=", "+", "-", "@")


def escape_formula(cell: str) -> str:
    """Return `cell`, with an apostrophe prepended if it starts like a formula."""
    return f"'{cell}" if cell.lstrip().startswith(_FORMULA_PREFIXES) else cell


def unescape_formula(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and escape_formula(cell[1:]) == cell else cell
