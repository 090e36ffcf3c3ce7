"""Driver commands that the tests of the command line share."""

CONV = "conv -n 2 -c 16 -H 8 -W 8 -k 8 -y 1 -x 1 -F 1"
REFUSED = "conv -n 3 -c 2 -H 8 -W 8 -k 4 -y 4 -x 4 -g 4 -F 4"
NOTED = "bnorm -n 16 -c 96 -H 35 -W 35 -m 1 --forw 0 -b 1 -r 1"
