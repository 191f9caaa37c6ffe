from dr_lab.cli import main

main()
