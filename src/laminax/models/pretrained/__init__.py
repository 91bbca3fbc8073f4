"""Models that were trained elsewhere: importing them, describing them and exporting them again."""
