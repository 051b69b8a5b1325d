"""This package prints and asks: tables, live views, the closing summary and the price prompt."""
