"""Both passes in Gluon, for Blackwell's tcgen05 and Hopper's wgmma. docs/native.md describes them."""
