"""Lets the tests import from src/, as the component does."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent / "src"))
# A cache written into src/ would look like an edit to a file watcher.
sys.dont_write_bytecode = True
