"""Each batch scheduler has two sides here: the login node's and the allocation's."""
