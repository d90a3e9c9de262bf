"""What a recipe will cost on a site, from its shapes alone. docs/scale.md gives the formulas."""
