from gradops._loops.root import find_root as find_root
from gradops._loops.scan import scan as scan
