"""The forms that a program takes between passes."""
