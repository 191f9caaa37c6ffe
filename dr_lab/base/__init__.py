"""What every package uses: errors, files, keys, the console and distributed helpers."""
