step() { put_files; }
