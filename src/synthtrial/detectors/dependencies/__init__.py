"""Static analysis of the local files that a `command` program depends on. It never imports or runs that program."""
