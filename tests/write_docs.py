"""Writes the generated pages of the manual: `python tests/write_docs.py`."""

import api_page
import catalogue_page
import operator_page

GENERATED = [api_page, catalogue_page, operator_page]

if __name__ == "__main__":
    for module in GENERATED:
        module.PAGE.write_text(module.page())
