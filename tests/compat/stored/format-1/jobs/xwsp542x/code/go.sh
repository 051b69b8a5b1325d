echo "task $1"; echo $1 > $GPUHOP_OUT/result; [ $1 = 0 -o $GPUHOP_ATTEMPT = 1 ]
