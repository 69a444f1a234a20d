"""Triggers (triggers.py), and the poisoning of rows with one (attack.py).

To add a built-in trigger that inserts a text, name it in `registry.INSERTED_TRIGGERS` and list its
texts in pools/NAMEs.txt. A trigger that needs code is a plug-in, which `load_trigger` loads.
"""
