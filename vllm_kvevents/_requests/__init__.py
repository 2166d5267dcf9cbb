"""Events and traces, each turned into requests. Only this decides where one starts and ends."""
