"""Every step that knows no target: load, scan, plan, verify, save, time."""
