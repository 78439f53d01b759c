"""Starting and watching a job's processes. Private: `d2lite.engine` exports `launch`.

A *member* is a process that called launch(). It runs one rank itself, or spawns several.
Member 0 is the *lead*: the others meet it, and send it their ranks' heartbeats.

Nothing is imported here, so that the watchdog's own process starts without PyTorch.
"""
