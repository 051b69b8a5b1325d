"""`cp` copies files to, from and between targets through this package."""
