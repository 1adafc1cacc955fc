"""`easgd launch`: one script on several machines, over the system's OpenSSH and rsync.

`job.py` runs a launch from start to end, and is the place to begin reading.
"""
