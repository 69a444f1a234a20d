"""From scan records to tables, figures and a page."""
