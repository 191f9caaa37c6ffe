"""Names that the tables of predictions share with those who read them."""

SUBGROUP = "subgroup_"  # starts the name of a column of subgroups
MISSING = "missing"  # the subgroup of the images that have no value
