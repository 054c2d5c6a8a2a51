"""Solution files. Tags and field names are the format of docs/saving.md: never rename one."""
