"""A search draws the values of parameters, and prunes the tasks that fall behind."""
