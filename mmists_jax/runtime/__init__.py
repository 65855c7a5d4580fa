"""Files, devices, compiled programs and arrays that may exceed memory."""
