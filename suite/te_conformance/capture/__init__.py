"""`te-conformance capture`: notes the TE calls of a running job."""
