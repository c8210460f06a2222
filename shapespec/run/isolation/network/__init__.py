"""The network guard in Python: reads leave a dry run, and nothing else does.

It works below every client, on `socket` and `ssl`. `sockets` hands what the job sends to a
`connection`, which reads it as HTTP (`messages`) and passes on only what changes nothing. `peers`
knows the job's own servers, and `hosts` those that the user has opened. `mail` stands in for a mail
server. Other programs and C code are left to `confinement`.
"""
