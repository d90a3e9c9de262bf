import sys
from pathlib import Path

# Recipes and Ray's actors find the toy environments by import path, as they would a user's.
sys.path.append(str(Path(__file__).parent))
