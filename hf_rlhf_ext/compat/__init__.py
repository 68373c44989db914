"""Names and settings that users bring from other projects."""
