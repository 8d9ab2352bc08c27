"""The working tree beside an earlier git revision: the same bits, and no less speed."""
