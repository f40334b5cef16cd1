"""Figures. `style` holds what all of them share."""
