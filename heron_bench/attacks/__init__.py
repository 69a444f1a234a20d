"""Triggers, and the poisoning of rows with one.

To add a built-in trigger, name it in `registry.INSERTED_TRIGGERS`. Then list its texts in
pools/NAMEs.txt, or give it a class in builtin.py.
"""
