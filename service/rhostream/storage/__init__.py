"""The write-ahead log and history, snapshots, backups, migrations, and the SQL stores."""
