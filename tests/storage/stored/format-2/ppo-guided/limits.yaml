overload: 1000.0
