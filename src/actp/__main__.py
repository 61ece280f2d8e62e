from actp.cli import main

main()
