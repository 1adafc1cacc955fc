"""Programs that run on the hosts. Each is sent as source and stands alone, since a host starts with a bare Python.

They use only the standard library of Python 3.8. Each gets its request as JSON, and prints its reply as one line.
"""
