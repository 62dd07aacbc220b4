from gradops._fuse.front import fuse as fuse
