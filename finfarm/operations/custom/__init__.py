"""Users' own operations, each made from one small class."""
