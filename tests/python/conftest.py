import pathlib
import sys

# Bytecode beside the sources would make Cargo rebuild the executable that embeds them.
sys.dont_write_bytecode = True
sys.path.insert(0, str(pathlib.Path(__file__).resolve().parents[2] / "assets" / "python"))
